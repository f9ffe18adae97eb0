# Usage: Rscript ctmcd.R COUNTS REPLICATES TOLERANCE. Prints the time of one EM fit, its log-likelihood, and the
# time of refits to redrawn rows. Each starts from crude rates.
suppressMessages(library(ctmcd))
arguments <- commandArgs(TRUE)
counts <- as.matrix(read.csv(arguments[1], header = FALSE))
fit <- function(table) {
  guess <- (table + 0.5) / pmax(rowSums(table), 1) * (rowSums(table) > 0)
  diag(guess) <- 0
  diag(guess) <- -rowSums(guess)
  gm(table, te = 1, method = "EM", gmguess = guess, eps = as.numeric(arguments[3]))
}
redraw <- function() t(apply(counts, 1, function(row) if (sum(row)) rmultinom(1, sum(row), row) else row))
result <- fit(counts)
once <- median(replicate(3, system.time(fit(counts))[["elapsed"]]))
set.seed(1)
refits <- system.time(for (i in seq_len(as.integer(arguments[2]))) fit(redraw()))[["elapsed"]]
cat(sprintf('{"fit": %g, "loglik": %.9f, "refits": %g}\n', once, tail(result$ll, 1), refits))
