"""`dlrt bench`: dlrt beside its peers and the host's limits, in one run."""
