"""HTTP: owns each request from its arrival to its last byte."""
