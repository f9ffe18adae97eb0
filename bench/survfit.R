# Usage: Rscript survfit.R FILE. Prints the CPU time of an Aalen-Johansen fit, and its values at time 3.
suppressMessages(library(survival))
rows <- read.csv(commandArgs(TRUE)[1])
rows$event <- factor(ifelse(rows$to == rows$from, 0, rows$to), c(0, 2, 3))
rows$from <- factor(rows$from, 1:3)
seconds <- system.time(
  fit <- survfit(Surv(start, stop, event) ~ 1, rows, id = id, istate = from, timefix = FALSE)
)
values <- summary(fit, times = 3)
cat(sprintf(
  '{"seconds": %g, "estimate": [%s], "se": [%s]}\n',
  sum(seconds[1:2]), toString(values$pstate), toString(values$std.err)
))
