// Uploads a slide, scores it and saves its heatmap, knowing nothing of histoaudit but its protos.
//
//   node score.js PROTOS ADDRESS TLS_DIR MODEL SLIDE HEATMAP.png
import { createHash, randomUUID } from "node:crypto";
import { createReadStream, createWriteStream, readFileSync, statSync } from "node:fs";
import { basename, join } from "node:path";
import { pipeline } from "node:stream/promises";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";

const CHUNK_BYTES = 1 << 20;

export function connect(protos, address, credentials) {
  const definitions = protoLoader.loadSync("histoaudit/v1/gateway.proto", {
    includeDirs: [protos],
    longs: Number,
    enums: String,
    defaults: true,
    json: true, // unpacks an operation's response
  });
  const { histoaudit, google } = grpc.loadPackageDefinition(definitions);
  return {
    gateway: new histoaudit.v1.GatewayService(address, credentials),
    operations: new google.longrunning.Operations(address, credentials),
  };
}

export function mutualTls(folder) {
  return grpc.credentials.createSsl(...["ca.crt", "tls.key", "tls.crt"].map((name) => readFileSync(join(folder, name))));
}

export function call(client, method, request) {
  return promisify(client[method]).call(client, request);
}

async function upload(gateway, path) {
  const hash = createHash("sha256");
  await pipeline(createReadStream(path), hash);
  const sha256 = hash.digest("hex");
  const { upload: held } = await call(gateway, "GetUpload", { sha256 });
  async function* messages() {
    yield { sha256, sizeBytes: statSync(path).size, offsetBytes: held.storedBytes };
    for await (const data of createReadStream(path, { start: held.storedBytes, highWaterMark: CHUNK_BYTES })) {
      yield { data };
    }
  }
  if (!held.complete) {
    await new Promise((resolve, reject) => {
      pipeline(messages, gateway.UploadFile((error) => (error ? reject(error) : resolve()))).catch(reject);
    });
  }
  return { sha256, name: basename(path) };
}

async function main(protos, address, tlsDir, model, slide, heatmap) {
  const { gateway, operations } = connect(protos, address, mutualTls(tlsDir));
  const files = [await upload(gateway, slide)];
  let operation = await call(gateway, "ScoreSlide", { requestId: randomUUID(), model, slide: { files } });
  while (!operation.done) operation = await call(operations, "WaitOperation", { name: operation.name });
  if (operation.error) throw new Error(operation.error.message);
  console.log(JSON.stringify({ operation: operation.name, ...operation.response }, null, 2));
  const pieces = gateway.FetchResult({ operation: operation.name, name: "heatmap.png" });
  await pipeline(
    pieces.map(({ data }) => data),
    createWriteStream(heatmap),
  );
}

if (process.argv[1] === fileURLToPath(import.meta.url)) await main(...process.argv.slice(2));
