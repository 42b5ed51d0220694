module server

// This line selects the runtime's defaults. From this release on, a listener uses MPTCP.
go 1.24
