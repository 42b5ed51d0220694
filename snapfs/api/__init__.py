"""The operations of snapfs, in one module for each group. `Client` combines them."""
