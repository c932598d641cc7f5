"""Documented size limits on input, set above the sizes of real data."""

MAX_POINTS = 50_000_000
MAX_SCAN_BYTES = 2 << 30
MAX_LABEL_BYTES = 16 << 20
MAX_BOXES_PER_SCAN = 10_000
MAX_DATASET_FILES = 200_000
MAX_UPLOAD_BYTES = 32 << 30
MAX_EXPANDED_BYTES = 64 << 30
MAX_CLASSES_PER_JOB = 1_000
MAX_CLASS_NAME_LENGTH = 100
MAX_COORDINATE = 1e12  # in the file's unit; a larger value is a sentinel for "no return"
MAX_JSON_SCAN_BYTES = 64 << 20
JSON_EXPANSION = 30  # the most memory that a parsed document takes, relative to its size
MAX_VIEWS_PER_SCAN = 2_000
MAX_IMAGE_BYTES = 64 << 20
MAX_IMAGE_PIXELS = 64_000_000
MAX_TILES = 20_000
MAX_DATASET_LABEL_BYTES = 128 << 20  # for a single file that labels a whole dataset
