"""The public functions. They resolve the caller's arguments, compute, and store on request."""
