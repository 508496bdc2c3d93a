# The options of `enginery run`; docs/cli.md has them all. Secrets go in the environment.

source: /etc/enginery/jobs
# Or a repository:
# source: https://github.com/OWNER/REPO.git
# branch: main
# path: jobs
# select: [env=prod]

listen: 127.0.0.1:8642
# tls_cert: /etc/enginery/fullchain.pem
# tls_key: /etc/enginery/key.pem
# public_url: https://llm.example.com

# store: s3://BUCKET/enginery
# memory: 48GiB
retain: 7d
log_format: json
