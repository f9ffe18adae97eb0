# One cell of examples/studies/weibull.toml: a simulation loop, then msm. Prints one line of JSON.
# Arguments: the number of replicates, the seed, the number of subjects and the Weibull shape.
suppressMessages(library(msm))
args <- as.numeric(commandArgs(TRUE))
set.seed(args[2])
subject_count <- args[3]
shape <- args[4]
rates <- rbind(c(0, 0.3, 0.1), c(0, 0, 0.4), c(0, 0, 0))
scale <- 1 / (0.4 * gamma(1 + 1 / shape))  # both transient states have a mean sojourn of 1 / 0.4

simulate_subject <- function(subject) {
  treated <- subject %% 2
  hazards <- c(0.3 * 0.6^treated, 0.1) / 0.4
  onset <- rweibull(1, shape, scale / sum(hazards)^(1 / shape))
  death <- onset + if (runif(1) < hazards[1] / sum(hazards)) rweibull(1, shape, scale) else 0
  # Visits fall at whole units of a clock that runs four times as fast during illness.
  clock <- 0:16
  time <- pmin(clock, onset) + pmin(pmax(clock - onset, 0) / 4, death - onset) +
    pmax(clock - onset - 4 * (death - onset), 0)
  state <- 1 + (time >= onset) + (time >= death)
  is_recorded <- time <= 4 & cumsum(state == 3) <= 1
  cbind(subject, time = pmin(time, death), state, treated)[is_recorded, , drop = FALSE]
}

estimate_replicate <- function() {
  rows <- as.data.frame(do.call(rbind, lapply(seq_len(subject_count), simulate_subject)))
  fit <- suppressWarnings(msm(state ~ time, subject, data = rows, qmatrix = rates, covariates = ~treated,
                              deathexact = 3, control = list(fnscale = nrow(rows))))
  log(hazard.msm(fit)$treated[1, "HR"])
}

seconds <- system.time(estimates <- replicate(args[1], estimate_replicate()))[["elapsed"]]
cat(sprintf('{"seconds": %.5f, "mean": %.5f}\n', seconds / args[1], mean(estimates)))
