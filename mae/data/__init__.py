"""From files to batches. A sample, its crop and its mask are a pure function of seed, data set and position."""
