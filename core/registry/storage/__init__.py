"""Object storage: the file system, S3, and the files that rows refer to."""
