version: 1
model: {hub: acme/tiny, revision: main}
labels: {env: prod}
validate: {tokens: 64, skip: [speed]}
