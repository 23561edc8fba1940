"""The OpenAI APIs, as vLLM, llama.cpp, SGLang and others serve them."""
