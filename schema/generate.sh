#!/usr/bin/env bash
# Regenerates src/ingcap_capnp.rs. Needs the `capnp` compiler.
set -euo pipefail
cd "$(dirname "$0")"
version=$(sed -n '/^name = "capnp"$/{n;s/version = "\([0-9]*\.[0-9]*\).*/\1/p}' ../Cargo.lock)
tools=${XDG_CACHE_HOME:-$HOME/.cache}/ingero/capnpc-$version
[ -x "$tools/bin/capnpc-rust" ] || cargo install --quiet --debug --root "$tools" --version "=$version.0" capnpc
capnp compile -o "$tools/bin/capnpc-rust:src" ingcap.capnp
# The compiler's own version would make the file differ from machine to machine.
sed -i '/^\/\/ capnp binary version/d' src/ingcap_capnp.rs
