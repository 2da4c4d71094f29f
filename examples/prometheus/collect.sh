#!/bin/sh
# Hands rdmashim's metrics to the node exporter's textfile collector. Run it as root each minute.
set -eu
file=${1:-/var/lib/prometheus/node-exporter}/rdmashim.prom
# Status 1 means that a broker is dead or did not answer. The metrics are whole then too.
rdmashim status --prometheus >"$file.new" || [ $? = 1 ]
# By a rename, so that no scrape sees half a file.
mv "$file.new" "$file"
