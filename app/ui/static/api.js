// Talking to the server, and the token that it asks for.

export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function call(path, { body, signal } = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const request = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(`api/${path}`, { headers, signal, ...request }).catch(() => {
    throw new Error("the page's server does not answer; is tokenbus ui still running?");
  });
  const content = await response.json().catch(() => ({ error: `the page's server answered ${response.status}` }));
  if (!response.ok || content.error) throw new Refusal(content.error, response.status);
  return content;
}

/** Keep the token of a link, or a token by itself. False if the text is neither. */
export function acceptToken(text) {
  const [, token] = text.trim().match(/^(?:.*#token=)?([\w-]+)$/) ?? [];
  if (token) localStorage.setItem("token", token);
  return Boolean(token);
}
