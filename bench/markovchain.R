# Usage: Rscript markovchain.R SEQUENCE REPLICATES. Prints the time of a bootstrap fit and its estimate, by row.
suppressMessages(library(markovchain))
arguments <- commandArgs(TRUE)
sequence <- readLines(arguments[1])
invisible(markovchainFit(sequence[1:50], method = "bootstrap", nboot = 2))
seconds <- system.time(fit <- markovchainFit(sequence, method = "bootstrap", nboot = as.integer(arguments[2])))
estimate <- fit$estimate@transitionMatrix
states <- sort(rownames(estimate))
cat(sprintf('{"seconds": %g, "estimate": [%s]}\n', seconds[["elapsed"]], toString(t(estimate[states, states]))))
