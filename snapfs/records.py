# TEMPORARY: this whole module. Use `snapfs.repository.records`.
from snapfs.repository.records import CONNECTIONS as CONNECTIONS
