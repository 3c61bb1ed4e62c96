"""Lightning's loops, fed with batches whose ids were sent a step ahead."""
