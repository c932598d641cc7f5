# Replaces the bundled object store with your own. Add these lines to .env:
#
#   COMPOSE_FILE=docker-compose.yml:deploy/compose.external-s3.yml
#   COTEACH3D_S3_ENDPOINT=https://s3.eu-west-1.amazonaws.com
#   COTEACH3D_S3_BUCKET=my-bucket
#
# Without COTEACH3D_S3_ACCESS_KEY and COTEACH3D_S3_SECRET_KEY, the host's IAM role is used.

x-external-s3: &external-s3
  environment:
    COTEACH3D_S3_ENDPOINT: ${COTEACH3D_S3_ENDPOINT:?set it in .env}
    COTEACH3D_S3_BUCKET: ${COTEACH3D_S3_BUCKET:?set it in .env}
    COTEACH3D_S3_PUBLIC_ENDPOINT: ${COTEACH3D_S3_PUBLIC_ENDPOINT:-}
    COTEACH3D_S3_REGION: ${COTEACH3D_S3_REGION:-}
    COTEACH3D_S3_ACCESS_KEY: ${COTEACH3D_S3_ACCESS_KEY:-}
    COTEACH3D_S3_SECRET_KEY: ${COTEACH3D_S3_SECRET_KEY:-}
    COTEACH3D_S3_SESSION_TOKEN: ${COTEACH3D_S3_SESSION_TOKEN:-}

services:
  api: *external-s3
  worker: *external-s3
  api-gpu: *external-s3
  worker-gpu: *external-s3
  migrate:
    <<: *external-s3
    depends_on: !override [postgres, redis]
  s3: !reset null
