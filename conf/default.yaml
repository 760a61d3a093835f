# Every setting at its default. Each may be left out; docs/configuration.md has the details.
# A duration is seconds, or text such as 90s or 5m. Saving this file applies it within two seconds.

server:
  listen: 127.0.0.1:11435   # `install` takes over Ollama's address instead
  allowedHosts: []          # Host names accepted besides the ones Ollama accepts
  trustedProxies: []        # peers whose X-Forwarded-For is believed
  maxBodySize: 64MB         # of a request that runs a model; uploads of models have no limit
  maxConnections: 20000
  clientTimeout: 60s        # for a client that stops sending or stops reading
  drainTimeout: 80s         # for running answers to finish when the sidecar stops

upstream:
  url: http://127.0.0.1:11434
  apiKeyEnv: null           # the environment variable that holds the upstream's own key
  outageWait: 60s           # how long requests are held while the upstream is away
  retries: 3
  retryOn: [429, 502, 503, 504]
  silenceTimeout: 1h        # four times this for an answer that is not streamed

rateLimiting:               # token buckets at the edge
  enabled: true
  global: {}                # rate 100, burst 1000: only a guard against runaway loops
  models: []                # - {name: "qwen3:32b", rate: 0.3, burst: 2, key: user_id}
  routes: []                # - {path: /api/embed, rate: 50, burst: 500}
  groups: []                # - {name: testers, rate: 1, burst: 10}

queue:                      # the leaky bucket in front of the GPU
  leakRate: auto            # as fast as the GPU finishes, or at most this rate of starts, such as 10/min
  slots: auto               # or at most this many requests at once for each loaded model
  capacity: 10000
  maxBytes: 1GB
  maxWait: null             # null: hold for as long as the client stays
  maxRun: null              # null: an answer may take as long as it needs
  keepAliveAfter: 25s       # null: never send fillers
  maxTurn: auto             # or the longest a caller keeps a warm GPU while another busy caller waits
  preempt: true             # false: nothing that runs gives way to a person, and no answer is continued

# The first rule that matches a caller's name or source counts. A key's own settings beat it.
callers: []                 # - {match: "night*", priority: background, weight: 1, group: testers, models: ["qwen3:*"]}

# A guard overrules what clients ask of a model.
guards: []                  # - {model: "qwen3:32b", numCtx: 12288, keepAlive: 1h, maxTokens: 8192}

auth:
  required: true            # once any key is listed; false: callers without one are served too
  keys: []                  # `ollama-sidecar keys add NAME` puts one here

admin:
  tokenEnv: null            # null: a token is made at first start, in the state folder
  publicMetrics: false
  publicStatus: false       # true: whoever may call sees the other callers' names on the page

prices: {}                  # "qwen3:32b": {input: 0.1, output: 0.42}, per million tokens

fallbacks: []               # - {model: "qwen3:32b", to: "qwen3:32b", url: "http://second-gpu:11434", slots: 1}

cluster:
  url: null                 # valkey://127.0.0.1:6379 shares budgets between sidecars
  passwordEnv: null
