// Runs two versions of a router. PHOENIX_HOST names the evalbook server that stores the results.
import { createDataset } from "@arizeai/phoenix-client/datasets";
import { asEvaluator, runExperiment } from "@arizeai/phoenix-client/experiments";

const messages = {
  billing: ["I was charged twice", "Where is my invoice?", "Refund me", "My card was charged"],
  account: ["I forgot my password", "Change my email", "I cannot log in", "Reset my password"],
};
const { datasetId } = await createDataset({
  name: "tickets",
  description: "Support messages, each with the team that should get it",
  examples: Object.entries(messages).flatMap(([team, texts]) =>
    texts.map((text) => ({ input: { text }, output: { team } })),
  ),
});

const correct = asEvaluator({
  name: "correct",
  kind: "CODE",
  evaluate: ({ output, expected }) => ({ score: output === expected?.team ? 1 : 0 }),
});

const routers = { "router-v1": /invoice/i, "router-v2": /invoice|charge|refund/i };
for (const [experimentName, isBilling] of Object.entries(routers)) {
  await runExperiment({
    experimentName,
    dataset: { datasetId },
    task: ({ input }) => (isBilling.test(String(input.text)) ? "billing" : "account"),
    evaluators: [correct],
  });
}
