#!/bin/sh
# An unmodified Redis with 100,000 keys. The first run loads them and takes a snapshot, and later
# runs restore it. `redis-cli -e ping` fails for as long as Redis is loading. Each replica
# starts with the snapshot's keys, so nothing that a client writes outlasts it.
#
#   tools/examples/redis.sh /var/tmp/redis 6400
#   redis-cli -p 6400 get key:7
set -eu
folder=${1:?usage: redis.sh FOLDER PORT [snapfs options]}
port=${2:?usage: redis.sh FOLDER PORT [snapfs options]}
shift 2

if [ ! -e "$folder/dump.rdb" ]; then
    mkdir -p "$folder"
    redis-server --dir "$folder" --port 0 --unixsocket fill.sock --enable-debug-command local >/dev/null &
    until redis-cli -s "$folder/fill.sock" debug populate 100000 >/dev/null 2>&1; do
        kill -0 $!
        sleep 0.1
    done
    redis-cli -s "$folder/fill.sock" shutdown save
    wait
fi

exec snapfs run redis --clean-env --detach --ready "exec:redis-cli -e -p $port ping" "$@" -- \
    redis-server --dir "$folder" --bind 127.0.0.1 --port "$port" --save ''
