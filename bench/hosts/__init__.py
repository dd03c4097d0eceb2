"""Stand-ins for a cluster on one machine: network namespaces, Ray, stores and toy actors."""
