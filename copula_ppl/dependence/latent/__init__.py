"""The correlation and the tails of normal scores that may be intervals or missing."""
