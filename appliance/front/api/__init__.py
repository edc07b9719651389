"""The OpenAI API: it turns a request's body into a job, and the job's output into a reply."""
