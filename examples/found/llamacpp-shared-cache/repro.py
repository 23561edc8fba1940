"""python repro.py URL exits 1 if the bug shows, 0 if not, and 2 if it cannot tell."""
import http.client, json, re, sys

REQUESTS = [
    {"model": "tiny", "max_tokens": 85, "stream": True, "stream_options": {"include_usage": True},
     "messages": [{"role": "user", "content": "car obtain fraud values ticket senior color" + " the" * 4156}]},
    {"model": "tiny", "max_tokens": 85, "stream": True, "stream_options": {"include_usage": True},
     "messages": [{"role": "user",
                   "content": "fear function benefit multiple ticket part emergency" + " the" * 4159}]},
]
PROBE = {"model": "tiny", "max_tokens": 4, "stream": True,
         "messages": [{"role": "user", "content": "reply with only the word yes"}]}
ROUTE = "/v1/chat/completions"
BUG = r"Context size has been exceeded"

def read(connection):
    response = connection.getresponse()
    text = response.read().decode(errors="replace")
    if response.status != 200:
        return f"HTTP {response.status}: {text[:2000]!a}"
    if error := re.search(r'(?ms)(^event: ?error|^error|"error": ?[{"]|"object": ?"error").*', text):
        return f"HTTP 200: {error[0][:2000]!a}"

def send(requests):
    """Connects first, so that they arrive together. Yields what went wrong."""
    host = re.sub("^http://|/.*", "", sys.argv[1])
    try:
        connections = [http.client.HTTPConnection(host, timeout=17) for _ in requests]
        for connection in connections:
            connection.connect()
        for connection, request in zip(connections, requests):
            connection.request("POST", ROUTE, json.dumps(request), {"content-type": "application/json"})
        yield from filter(None, map(read, connections))
    except Exception as error:
        yield f"no answer: {error!a} {getattr(error, 'partial', b'')[-2000:]}"

def end(code, message):
    print(message)
    sys.exit(code)

if len(sys.argv) != 2:
    end(2, __doc__)
problems = []
for requests in [[PROBE]] + [REQUESTS, [PROBE]] * 3:
    for problem in send(requests):
        if re.search(BUG, problem):
            end(1, f"Reproduced: {problem}")
        problems.append(problem)
if problems:
    end(2, f"Not reproduced, but it failed in another way: {problems[0]}")
end(0, "Not reproduced.")
