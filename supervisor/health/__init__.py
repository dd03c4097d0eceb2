"""The watchdogs, which tell a hung process from a slow one."""
