"""The table of passes, the driver that runs it, and the back ends that choose among its rows."""
