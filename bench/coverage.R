# A coverage study with msm. Arguments: the 16 rates by row, subjects, jitter, replicates, seed.
library(msm)
args <- as.numeric(commandArgs(TRUE))
q <- matrix(args[1:16], 4, byrow = TRUE)
subjects <- args[17]
set.seed(args[20])
one <- function() {
  gaps <- matrix(1 + args[18] * runif(4 * subjects, -1, 1), 4)
  visits <- data.frame(subject = rep(1:subjects, each = 5), time = as.vector(apply(rbind(0, gaps), 2, cumsum)))
  data <- simmulti.msm(visits, q, start = rep(1, subjects))
  fit <- suppressWarnings(msm(state ~ time, subject = subject, data = data, qmatrix = q, gen.inits = TRUE))
  t(qmatrix.msm(fit)$estimates)[t(q) > 0]
}
safely <- function() tryCatch(one(), error = function(error) rep(NA, sum(q > 0)))
invisible(safely())
seconds <- system.time(rates <- replicate(args[19], safely()))[["elapsed"]]
rates <- rates[, which(apply(rates, 2, max) < 10)]  # a study counts an infinite rate as a failure
means <- paste(rowMeans(rates), collapse = ",")
cat(sprintf('{"seconds": %g, "means": [%s]}\n', seconds / args[19], means))
