#!/bin/sh
# Hands rdmashim's metrics to the node exporter's textfile collector. Run it as root each minute.
set -eu
file=${1:-/var/lib/prometheus/node-exporter}/rdmashim.prom
# By a rename, so that no scrape sees half a file.
rdmashim status --prometheus >"$file.new"
mv "$file.new" "$file"
