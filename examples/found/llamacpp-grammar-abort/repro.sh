#!/bin/sh
# sh repro.sh URL exits 1 if the bug shows, 0 if not, and 2 if it cannot tell.
[ $# = 1 ] || { echo "Usage: sh repro.sh URL"; exit 2; }
BASE=$(echo "$1" | sed -E 's#([^/:])/.*#\1#')
ROUTE=/v1/chat/completions
PROBE='{"model": "tiny", "max_tokens": 4, "stream": true, "messages": [{"role": "user", "content": "reply with only the word yes"}]}'

requests() {
    post '{"model": "tiny", "max_tokens": 48, "stream": true, "stream_options": {"include_usage": true}, "ignore_eos": true, "response_format": {"type": "json_schema", "json_schema": {"name": "verdict", "schema": {"type": "object", "properties": {"agree": {"type": "boolean"}}, "required": ["agree"], "additionalProperties": false}}}, "messages": [{"role": "user", "content": "dat problems than itself ticket protected end food"}]}' | problem &
    wait
}

post() {
    body=$1
    shift
    printf '%s' "$body" | curl -sSN --noproxy '*' --max-time 1800.0 -w '\nHTTP %{http_code}\n' \
        -H 'Content-Type: application/json' -H Expect: --data-binary @- "$@" "$BASE$ROUTE" 2>&1
}

# Prints a line if the answer is an error, or curl could not get it.
problem() {
    answer=$(cat)
    status=$(printf '%s\n' "$answer" | grep '^HTTP ...$')
    if [ "$status" = "HTTP 200" ] || [ "$status" = "HTTP 000" ]; then
        answer=$(printf '%s\n' "$answer" | grep -E -A1 '^(event: )?error|"error": ?[{"]|curl: \(') || return
    fi
    printf '%s: %.2000s\n' "$status" "$(printf '%s\n' "$answer" | grep -v '^HTTP ...$' | tr -cd ' -~')"
}

probe() { post "$PROBE" --max-time 5 | problem; }

problems=$(probe)
[ -z "$problems" ] || { printf 'The server cannot be tested: %s\n' "$problems"; exit 2; }
BUG='curl: \((7|18|52|55|56)\)'
for attempt in $(seq 3); do
    during=$(requests)
    sleep 0.3
    after=$(probe)
    if shown=$(printf '%s\n' "$after" | grep -E -m1 "$BUG"); then
        printf 'Reproduced: %s\n' "$shown"
        exit 1
    fi
    problems=${problems:-${during:-$after}}
done
[ -z "$problems" ] || { printf 'Not reproduced, but it failed in another way: %s\n' "$problems"; exit 2; }
echo "Not reproduced."
