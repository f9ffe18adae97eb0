# Fit the model in a directory written by msm.py, from crude rates. Prints one line of JSON.
# A second argument asks for timings: short fits are repeated, and so many bootstrap refits follow.
suppressMessages(library(msm))
args <- commandArgs(TRUE)
rows <- read.csv(file.path(args[1], "rows.csv"))
source(file.path(args[1], "arguments.R"))
held <- arguments$held
arguments$held <- NULL

fit_once <- function() {
  crude <- crudeinits.msm(state ~ time, subject, arguments$qmatrix, rows,
                          censor = arguments[["censor"]], censor.states = arguments$censor.states)
  arguments$qmatrix <- ifelse(held > 0, held, crude)
  call <- c(list(state ~ time, subject = quote(subject), data = quote(rows)), arguments)
  tryCatch(suppressWarnings(do.call("msm", call)), error = function(error) NULL)
}

times <- c()
repeat {
  times <- c(times, system.time(fit <- fit_once(), gcFirst = FALSE)[["elapsed"]])
  if (is.na(args[2]) || sum(times) > 1 || length(times) == 5) break
}
refits <- if (is.na(args[2])) 0 else as.integer(args[2])
refit <- if (refits > 0) system.time(boot.msm(fit, stat = qmatrix.msm, B = refits))[["elapsed"]] / refits else 0
loglik <- if (is.null(fit)) "null" else sprintf("%.6f", -fit$minus2loglik / 2)
cat(sprintf('{"seconds": %.4f, "loglik": %s, "refit_seconds": %.4f}\n', median(times), loglik, refit))
