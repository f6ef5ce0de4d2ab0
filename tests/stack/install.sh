#!/usr/bin/env bash
# Builds the servers of the stack from source into DIR/bin, skipping those that are there.
# Needs Go 1.27. Usage: install.sh DIR
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "$1/bin"
bin=$(cd "$1/bin" && pwd)
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT
export CGO_ENABLED=0

PROMETHEUS=v0.316.0  # Prometheus 3.16.0
JAEGER=v1.75.0       # holds Jaeger 2.12.0
ALERTMANAGER=v0.35.0
COLLECTOR=v0.165.0

# `go install` refuses modules with replace directives, so each is built as a scratch module's tool.
build_tools() {
    local destination=$1
    shift
    cd "$(mktemp -d "$work/module.XXXX")"
    go mod init scratch
    go get -tool "$@"
    GOBIN=$destination go install tool
}

if [ ! -x "$bin/prometheus" ] || [ ! -x "$bin/promtool" ]; then
    build_tools "$bin" github.com/prometheus/prometheus/cmd/{prometheus,promtool}@$PROMETHEUS
fi
if [ ! -x "$bin/jaeger" ]; then
    build_tools "$bin" github.com/jaegertracing/jaeger/cmd/jaeger@$JAEGER
fi
if [ ! -x "$bin/alertmanager" ]; then
    # The module embeds a web UI that it does not ship. The tests need only the API.
    cd "$work"
    go mod download github.com/prometheus/alertmanager@$ALERTMANAGER
    cp -r "$(go env GOMODCACHE)/github.com/prometheus/alertmanager@$ALERTMANAGER" alertmanager
    chmod -R u+w alertmanager
    mkdir -p alertmanager/ui/app/dist
    echo "built without its UI" > alertmanager/ui/app/dist/index.html
    go build -C alertmanager -o "$bin/alertmanager" ./cmd/alertmanager
fi
if ! cmp -s "$here/collector-builder.yaml" "$bin/otelcol.yaml"; then
    build_tools "$work" go.opentelemetry.io/collector/cmd/builder@$COLLECTOR
    "$work/builder" --config "$here/collector-builder.yaml"
    cp otelcol/otelcol "$bin/otelcol"
    cp "$here/collector-builder.yaml" "$bin/otelcol.yaml"
fi
if [ ! -x "$bin/docker-compose" ] && ! docker compose version > /dev/null 2>&1; then
    micromamba create --yes --quiet --prefix "$bin/../compose" --channel conda-forge docker-compose
    ln -sf "$(find "$bin/../compose" -name docker-compose -type f -perm -u+x | head -n 1)" "$bin/docker-compose"
fi
