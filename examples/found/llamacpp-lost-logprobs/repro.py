"""python repro.py URL exits 1 if the bug shows, 0 if not, and 2 if it cannot tell."""
import http.client, json, math, re, sys

REQUESTS = [
    {"body": {"model": "tiny", "max_tokens": 62, "stream": True, "stream_options": {"include_usage": True},
              "temperature": 0,
              "messages": [{"role": "user", "content": "comfort grand sample capacity ticket work"}]}},
    {"watch": True,
     "body": {"model": "tiny", "max_tokens": 62, "stream": True, "stream_options": {"include_usage": True},
              "temperature": 0, "logprobs": True, "top_logprobs": 1,
              "messages": [{"role": "user", "content": "number base log result ticket connected via via"}]}},
]
PROBE = {"body": {"model": "tiny", "max_tokens": 4, "stream": True,
                  "messages": [{"role": "user", "content": "reply with only the word yes"}]}}
ROUTE = "/v1/chat/completions"
BUG = r"^wrong answer"

def choices_in(events):
    """The pieces of each choice."""
    choices = {}
    for event in events:
        for piece in event.get("choices") or []:
            choices.setdefault(piece.get("index") or 0, []).append(piece)
    return list(choices.values())

def text_of(choice):
    text = ""
    for piece in choice:
        said = piece.get("delta") or piece.get("message") or {"content": piece.get("text")}
        text += said.get("content") or ""
    return text

def logprobs_of(choice):
    """For each token: its text, its logprob, and those of the likeliest tokens."""
    for piece in choice:
        given = piece.get("logprobs") or {}
        for step in given.get("content") or []:
            rivals = {rival["token"]: rival["logprob"] for rival in step.get("top_logprobs") or []}
            yield step.get("token"), step.get("logprob"), rivals
        tokens = given.get("tokens") or []
        rivals = given.get("top_logprobs") or [{}] * len(tokens)
        yield from zip(tokens, given.get("token_logprobs") or [], rivals)

def flaw(request, events):
    asked = request["body"].get("logprobs")
    for choice in [] if asked is None or asked is False else choices_in(events):
        logprobs = [logprob for _, logprob, _ in logprobs_of(choice)]
        if text_of(choice) and not logprobs:
            return "it has no logprobs"
        pieces = sum(bool(text_of([piece])) for piece in choice)
        if len(logprobs) < 0.5 * pieces - 2:
            return f"it has {len(logprobs)} logprobs for {pieces} pieces of text"
        if any(each is None or math.isnan(each) or each == math.inf for each in logprobs):
            return "a logprob is NaN or null"

def read(connection, request):
    response = connection.getresponse()
    text = response.read().decode(errors="replace")
    if response.status != 200 or re.search('"error": ?[{"]', text):
        return f"HTTP {response.status}: {text[-2000:]!a}"
    pieces = re.findall(r"(?m)^data: ?({.*)", text) or re.findall(r"(?s)^\s*{.*", text)
    if request["body"] in [watched["body"] for watched in WATCHED]:
        wrong = flaw(request, [json.loads(piece) for piece in pieces])
        return wrong and f"wrong answer: {wrong!a}"

def send(requests):
    """Connects first, so that they arrive together. Yields what went wrong."""
    headers = {"content-type": "application/json"}
    host = re.sub("^http://|/.*", "", sys.argv[1])
    try:
        connections = [http.client.HTTPConnection(host, timeout=5) for _ in requests]
        for connection in connections:
            connection.connect()
        for connection, request in zip(connections, requests):
            connection.request("POST", ROUTE, json.dumps(request["body"]), headers)
        yield from filter(None, map(read, connections, requests))
    except Exception as error:
        yield f"no answer: {error!a}"

def end(code, message):
    print(message)
    sys.exit(code)

if len(sys.argv) != 2:
    end(2, __doc__)
WATCHED = [request for request in REQUESTS if request.get("watch")]
for problem in send([PROBE]):
    end(2, f"The server cannot be tested: {problem}")
for request in list(WATCHED):  # what is wrong even alone is the model's habit
    if list(send([request])):
        WATCHED.remove(request)
problems = []
for requests in [REQUESTS, [PROBE]] * 3:
    for problem in send(requests):
        if re.search(BUG, problem):
            end(1, f"Reproduced: {problem}")
        problems.append(problem)
if problems:
    end(2, f"Not reproduced, but it failed in another way: {problems[0]}")
if not any(request.get("watch") for request in WATCHED):
    end(0, "Not reproduced: it is wrong even alone. That is a habit, if the server had just started.")
end(0, "Not reproduced.")
