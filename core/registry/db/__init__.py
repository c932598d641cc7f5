"""The database: schema, dialects, migration and pagination."""
