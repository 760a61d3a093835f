// node ask.mjs CALL QUESTION: prints the answer's text, or the client's error and exits with 1.
// QUESTION is tests.support.real_clients.Question as JSON.
const [call, question] = process.argv.slice(2);
const { url, model, prompt, tokens, key, timeout, retries } = JSON.parse(question);
const messages = [{ role: "user", content: prompt }];

if (timeout) {
  // The two timers of Node's own fetch, which are otherwise 300 s.
  const { Agent, setGlobalDispatcher } = await import("undici");
  setGlobalDispatcher(new Agent({ headersTimeout: timeout * 1000, bodyTimeout: timeout * 1000 }));
}

async function ollama(method, fields) {
  const { Ollama } = await import("ollama");
  const client = new Ollama({ host: url, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  return client[method]({ model, options: { num_predict: tokens }, ...fields });
}

async function openai() {
  const { OpenAI } = await import("openai");
  return new OpenAI({ baseURL: `${url}/v1`, apiKey: key ?? "ollama", maxRetries: retries });
}

async function joined(stream, textOf) {
  let text = "";
  for await (const part of await stream) text += textOf(part) ?? "";
  return text;
}

const completion = async (stream) =>
  (await openai()).chat.completions.create({ model, messages, max_tokens: tokens, stream });

const calls = {
  "ollama-js chat": async () => (await ollama("chat", { messages })).message.content,
  "ollama-js chat stream": () => joined(ollama("chat", { messages, stream: true }), (part) => part.message.content),
  "ollama-js generate stream": () => joined(ollama("generate", { prompt, stream: true }), (part) => part.response),
  "openai-node chat": async () => (await completion(false)).choices[0].message.content,
  "openai-node chat stream": () => joined(completion(true), (chunk) => chunk.choices[0].delta.content),
  "openai-node responses helper stream": async () => {
    const stream = (await openai()).responses.stream({ model, input: prompt, max_output_tokens: tokens });
    return (await stream.finalResponse()).output[0].content[0].text;
  },
};

try {
  process.stdout.write(await calls[call]());
} catch (error) {
  for (let cause = error; cause; cause = cause.cause) console.error(`${cause.name}: ${cause.message}`);
  process.exitCode = 1;
}
