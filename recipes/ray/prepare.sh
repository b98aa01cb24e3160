#!/bin/bash
# Prepare on a Ray cluster whose nodes have arrowfeed[ray,s3] and credentials for the bucket:
#
#   export RAY_API_SERVER_ADDRESS=http://HEAD:8265
#   recipes/ray/prepare.sh mix.yaml s3://bucket/cache s3://bucket/ready
#
# Further flags go to `arrowfeed prepare`. The job goes on if this shell ends, and a second job builds only what is missing.
set -euo pipefail

usage="give the training recipe, a URL for the cache and a URL for the rows"
recipe=${1:?$usage} cache=${2:?$usage} output=${3:?$usage}

# Only the recipe is sent, so the data that it names must be at URLs.
sent=$(mktemp -d)
trap 'rm -r "$sent"' EXIT
cp "$recipe" "$sent/recipe.yaml"

ray job submit --working-dir "$sent" -- \
  python -m arrowfeed prepare --config recipe.yaml --executor ray \
  --prepare_cache_dir "$cache" --output_dir "$output" "${@:4}"
