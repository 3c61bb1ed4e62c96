"""What an export holds on disk. Both the exporter and the runtime read this, and it imports neither."""
