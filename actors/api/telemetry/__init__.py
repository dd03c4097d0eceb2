"""The API's metrics, its request log and its reports to the supervisor."""
