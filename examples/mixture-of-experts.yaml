# yaml-language-server: $schema=../schemas/job.schema.json
# A mixture of experts for a team: eight requests are decoded together.
model: ibm-granite/granite-3.1-1b-a400m-instruct
quantization: int6
target: {batch_size: 8}
serve:
  aliases: [granite, ibm-granite/granite-3.1-1b-a400m-instruct]
