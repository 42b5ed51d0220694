"""What snapfs reports about itself: logs, traces and metrics."""
