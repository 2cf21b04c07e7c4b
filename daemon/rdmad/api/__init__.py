"""The operations, their views, and the service that joins the broker and the monitor."""
