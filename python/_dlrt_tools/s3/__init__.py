"""dlrt's one S3 client. The commands import it, and libdlrt runs `server` as a helper process."""
