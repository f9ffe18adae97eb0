"""Files and data frames to columns of cells, dates and matrices."""
