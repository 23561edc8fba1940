"""python repro.py URL exits 1 if the bug shows, 0 if not, and 2 if it cannot tell."""
import http.client, json, re, sys, time

REQUESTS = [
    {"model": "tiny", "max_tokens": 48, "stream": True, "stream_options": {"include_usage": True},
     "ignore_eos": True,
     "response_format": {"type": "json_schema",
                         "json_schema": {"name": "verdict",
                                         "schema": {"type": "object",
                                                    "properties": {"agree": {"type": "boolean"}},
                                                    "required": ["agree"], "additionalProperties": False}}},
     "messages": [{"role": "user", "content": "dat problems than itself ticket protected end food"}]},
]
PROBE = {"model": "tiny", "max_tokens": 4, "stream": True,
         "messages": [{"role": "user", "content": "reply with only the word yes"}]}
ROUTE = "/v1/chat/completions"
BUG = r"^no answer: (?!.*timed out)"

def read(connection):
    response = connection.getresponse()
    text = response.read().decode(errors="replace")
    if response.status != 200 or re.search('"error": ?[{"]', text):
        return f"HTTP {response.status}: {text[-2000:]!a}"

def send(requests):
    """Yields what went wrong."""
    host = re.sub("^http://|/.*", "", sys.argv[1])
    try:
        connections = [http.client.HTTPConnection(host, timeout=5) for _ in requests]
        for connection, request in zip(connections, requests):
            connection.request("POST", ROUTE, json.dumps(request), {"content-type": "application/json"})
        yield from filter(None, map(read, connections))
    except Exception as error:
        yield f"no answer: {error!a}"

def end(code, message):
    print(message)
    sys.exit(code)

if len(sys.argv) != 2:
    end(2, __doc__)
for problem in send([PROBE]):
    end(2, f"The server cannot be tested: {problem}")
problems = []
for attempt in range(3):
    problems += send(REQUESTS)
    time.sleep(0.3)
    for problem in send([PROBE]):
        if re.search(BUG, problem):
            end(1, f"Reproduced: the server is down. {problem}")
        problems.append(problem)
if problems:
    end(2, f"Not reproduced, but it failed in another way: {problems[0]}")
end(0, "Not reproduced.")
