"""The pager, which gives restored processes their memory through userfaultfd while they run."""
