"use strict";
const SAMPLE_RATE = 16000;
const MAX_TAKE_SECONDS = 28;
const MAX_CHARACTERS_PER_SECOND = 30;
const TAIL_MILLISECONDS = 300; // Speakers press the key while the last word is still sounding.
const MESSAGES = {
  en: {
    title: "Record phrases",
    introduction: "Read each phrase aloud as you normally speak. Nothing leaves this device until you send the saved file.",
    name: "Your name",
    script: "Your script (each speaker needs a different one)",
    consent: "I agree that my voice is recorded, and used to train and test a speech model.",
    start: "Start", record: "Record", stop: "Stop", replay: "Replay", redo: "Redo", back: "Back", skip: "Skip",
    save: "Save archive", erase: "Erase my takes", eraseQuestion: "Erase all your takes from this browser?",
    phrase: "Phrase", recorded: "recorded", recording: "Recording…",
    kept: "Take stored. Replay and Redo apply to it.", hasTake: "This phrase is recorded.",
    finished: "That was the last phrase. Save the archive and send it back.",
    saved: "The archive is in your downloads. Send it to whoever gave you this page.",
    silent: "That take was silent. Check the microphone, and record it again.",
    clipped: "That take was clipped. Move back or lower the input level, and record it again.",
    short: "That take was too short for the phrase. Record it again.",
    long: "That take was too long. Record it again, and stop when the phrase ends.",
    refused: "The browser refused the microphone. Allow it for this page in the browser's and the system's settings, then press Start.",
    missing: "No working microphone was found. Connect one, then press Start.",
    unsupported: "This browser offers no microphone here. Open the file in Chrome, Edge or Firefox.",
    storage: "This browser cannot store the takes. Save the archive before you close or reload the page.",
  },
  ru: {
    title: "Запись фраз",
    introduction: "Читайте каждую фразу вслух обычным голосом. Записи остаются на этом устройстве, пока вы сами не отправите файл.",
    name: "Ваше имя",
    script: "Ваш список (у каждого диктора свой)",
    consent: "Я разрешаю записать мой голос и использовать его для обучения и проверки речевой модели.",
    start: "Начать", record: "Записать", stop: "Стоп", replay: "Прослушать", redo: "Заново", back: "Назад", skip: "Пропустить",
    save: "Сохранить архив", erase: "Стереть мои записи", eraseQuestion: "Стереть все ваши записи из этого браузера?",
    phrase: "Фраза", recorded: "записано", recording: "Идёт запись…",
    kept: "Запись сохранена. Её можно прослушать или сделать заново.", hasTake: "Эта фраза уже записана.",
    finished: "Это была последняя фраза. Сохраните архив и отправьте его.",
    saved: "Архив в загрузках. Отправьте его тому, кто дал вам эту страницу.",
    silent: "В записи тишина. Проверьте микрофон и запишите ещё раз.",
    clipped: "Запись перегружена. Отодвиньтесь или уменьшите уровень и запишите ещё раз.",
    short: "Запись слишком короткая для этой фразы. Запишите ещё раз.",
    long: "Запись слишком длинная. Запишите ещё раз и остановите в конце фразы.",
    refused: "Браузер не дал доступ к микрофону. Разрешите его в настройках браузера и системы и нажмите «Начать».",
    missing: "Микрофон не найден. Подключите его и нажмите «Начать».",
    unsupported: "Этот браузер не даёт здесь доступа к микрофону. Откройте файл в Chrome, Edge или Firefox.",
    storage: "Браузер не может хранить записи. Сохраните архив, прежде чем закрыть или обновить страницу.",
  },
};

const getElement = (id) => document.getElementById(id);
const plan = JSON.parse(getElement("data").textContent);
const messages = MESSAGES[plan.language];
const state = {
  speaker: null, // { name, script, consentedAt }
  prompts: [],
  takes: new Map(), // prompt index -> WAV bytes
  index: 0,
  lastIndex: null, // of the take that was just recorded
  blocks: null, // the samples of the take in progress
  isStopping: false,
  audioContext: null,
  database: null,
};

// ---------------------------------------------------------------------------------------------- Storage

function toPromise(request, eventName = "onsuccess") {
  return new Promise((resolve, reject) => {
    request[eventName] = () => resolve(request.result);
    request.onerror = request.onabort = () => reject(request.error);
  });
}

async function openDatabase() {
  const request = indexedDB.open(`hometune-${plan.id}`);
  request.onupgradeneeded = () => request.result.createObjectStore("entries");
  state.database = await toPromise(request);
}

/** Run `operation` on the store, and return its result once the transaction is on disk. */
async function accessStore(operation) {
  try {
    const transaction = state.database.transaction("entries", "readwrite", { durability: "strict" });
    const request = operation(transaction.objectStore("entries"));
    await toPromise(transaction, "oncomplete");
    return request.result;
  } catch {
    showError(messages.storage);
  }
}

function getTakeKey(index) {
  return [state.speaker.name.toLowerCase(), state.speaker.script, index];
}

function getTakeRange() {
  return IDBKeyRange.bound(getTakeKey(0), getTakeKey(Infinity));
}

// ------------------------------------------------------------------------------------------------ Audio

async function openMicrophone() {
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false, channelCount: 1 };
  const stream = await navigator.mediaDevices.getUserMedia({ audio });
  await state.audioContext?.close();
  const context = (state.audioContext = new AudioContext());
  // An AudioWorklet needs a module URL, which browsers restrict on a page that is opened from a file.
  const processor = context.createScriptProcessor(2048, 1, 1);
  processor.onaudioprocess = ({ inputBuffer }) => {
    const block = inputBuffer.getChannelData(0).slice();
    getElement("level").value = 20 * Math.log10(Math.max(1e-3, ...block.map(Math.abs)));
    state.blocks?.push(block);
    if (state.blocks?.length * block.length > MAX_TAKE_SECONDS * context.sampleRate) stopRecording();
  };
  context.createMediaStreamSource(stream).connect(processor).connect(context.destination);
  stream.getAudioTracks()[0].onended = () => showSetup(messages.missing);
}

/** Return the key of a message if the take is unusable. */
function findTakeProblem(blocks, text) {
  const sampleCount = blocks.length * (blocks[0]?.length ?? 0);
  const seconds = sampleCount / state.audioContext.sampleRate;
  const levels = blocks.map((block) => Math.hypot(...block) / Math.sqrt(block.length));
  const clippedCount = blocks.reduce((count, block) => count + block.filter((value) => Math.abs(value) > 0.99).length, 0);
  const [floor, peak] = [Math.min(...levels), Math.max(0, ...levels)];
  if (clippedCount > 0.001 * sampleCount) return "clipped";
  if (peak < 0.003 || peak < 2 * floor) return "silent"; // Room noise alone has a steady level.
  if (seconds < 0.4 + text.length / MAX_CHARACTERS_PER_SECOND) return "short";
  return seconds > MAX_TAKE_SECONDS ? "long" : null;
}

/** Return little-endian bytes. Each field is a string, or [byte count, integer]. */
function packFields(...fields) {
  const toBytes = ([size, value]) => Array.from({ length: size }, (_, index) => (value >>> (8 * index)) & 255);
  return Uint8Array.from(fields.flatMap((field) => (typeof field === "string" ? [...new TextEncoder().encode(field)] : toBytes(field))));
}

async function encodeWav(blocks) {
  const buffer = new AudioBuffer({ length: blocks.length * blocks[0].length, sampleRate: state.audioContext.sampleRate });
  blocks.forEach((block, index) => buffer.copyToChannel(block, 0, index * block.length));
  const encode = async (samples, rate) => {
    const pcm = Int16Array.from(samples, (value) => 32767 * Math.max(-1, Math.min(1, value)));
    const format = [[4, 16], [2, 1], [2, 1], [4, rate], [4, 2 * rate], [2, 2], [2, 16]];
    const header = packFields("RIFF", [4, 36 + pcm.byteLength], "WAVEfmt ", ...format, "data", [4, pcm.byteLength]);
    return new Blob([header, pcm]).arrayBuffer();
  };
  // decodeAudioData resamples with a low-pass filter, which playing a buffer does not.
  const original = await encode(buffer.getChannelData(0), buffer.sampleRate);
  const resampled = await new OfflineAudioContext(1, 1, SAMPLE_RATE).decodeAudioData(original);
  return new Uint8Array(await encode(resampled.getChannelData(0), SAMPLE_RATE));
}

// ---------------------------------------------------------------------------------------------- Archive

const CRC_TABLE = Array.from({ length: 256 }, (_, value) => {
  for (let bit = 0; bit < 8; bit++) value = value & 1 ? 0xedb88320 ^ (value >>> 1) : value >>> 1;
  return value;
});

/** Return an uncompressed zip file of [ASCII name, bytes] entries. */
function createZip(entries) {
  const parts = [];
  const directory = [];
  let offset = 0;
  for (const [name, bytes] of entries) {
    const crc = ~bytes.reduce((value, byte) => CRC_TABLE[(value ^ byte) & 255] ^ (value >>> 8), -1);
    // Version, flags, method, time, date, checksum, both sizes, and the lengths of the name and the extra field.
    const fields = [[2, 20], [2, 0], [2, 0], [2, 0], [2, 33], [4, crc], [4, bytes.length], [4, bytes.length], [2, name.length], [2, 0]];
    const header = packFields("PK\x03\x04", ...fields, name);
    directory.push(packFields("PK\x01\x02", [2, 20], ...fields, [2, 0], [2, 0], [2, 0], [4, 0], [4, offset], name));
    parts.push(header, bytes);
    offset += header.length + bytes.length;
  }
  const directorySize = directory.reduce((size, entry) => size + entry.length, 0);
  const end = packFields("PK\x05\x06", [4, 0], [2, entries.length], [2, entries.length], [4, directorySize], [4, offset], [2, 0]);
  return new Blob([...parts, ...directory, end], { type: "application/zip" });
}

function saveArchive() {
  const { name, consentedAt } = state.speaker;
  const takes = [...state.takes].sort(([first], [second]) => first - second);
  const rows = takes.map(([index]) => {
    const { text, kind } = state.prompts[index];
    return JSON.stringify({ file_name: `${index + 1}.wav`, text, speaker: name, kind });
  });
  const consent = JSON.stringify({ speaker: name, statement: messages.consent, time: consentedAt });
  const texts = Object.entries({ "metadata.jsonl": rows.join("\n"), "consent.json": consent });
  const entries = [...texts.map(([file, text]) => [file, new TextEncoder().encode(text)]), ...takes.map(([index, bytes]) => [`${index + 1}.wav`, bytes])];
  const download = `${name.replace(/[^\p{L}\p{N}]+/gu, "_")}-${plan.id}.zip`;
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(createZip(entries)), download }).click();
  render(messages.saved);
}

// -------------------------------------------------------------------------------------------- Interface

function showError(message) {
  getElement("error").textContent = message;
}

function showSetup(message) {
  state.blocks = null;
  getElement("setup").hidden = false;
  getElement("session").hidden = true;
  showError(message);
}

function getReviewIndex() {
  return state.lastIndex ?? state.index;
}

function render(status) {
  const { prompts, takes, index } = state;
  const isRecording = Boolean(state.blocks);
  getElement("position").textContent = `${state.speaker.name} · ${messages.phrase} ${index + 1} / ${prompts.length} · ${takes.size} ${messages.recorded}`;
  Object.assign(getElement("progress"), { max: prompts.length, value: takes.size });
  getElement("phrase").textContent = prompts[index].text;
  getElement("hint").textContent = prompts[index].hint;
  getElement("status").textContent = status ?? (takes.has(index) ? messages.hasTake : "");
  getElement("record").firstChild.textContent = isRecording ? messages.stop : messages.record;
  getElement("record").classList.toggle("recording", isRecording);
  const hasTake = takes.has(getReviewIndex());
  const isEnabled = { replay: hasTake, redo: hasTake, back: index > 0, skip: index + 1 < prompts.length, save: takes.size, erase: takes.size };
  for (const [id, value] of Object.entries(isEnabled)) getElement(id).disabled = isRecording || !value;
}

const player = new Audio();

function startRecording() {
  player.pause();
  state.audioContext.resume();
  state.blocks = [];
  showError("");
  render(messages.recording);
}

async function stopRecording() {
  if (state.isStopping) return;
  state.isStopping = true;
  await new Promise((resolve) => setTimeout(resolve, TAIL_MILLISECONDS));
  const { index, prompts } = state;
  const blocks = state.blocks?.splice(0) ?? [];
  const problem = findTakeProblem(blocks, prompts[index].text);
  if (problem) {
    showError(messages[problem]);
  } else {
    const bytes = await encodeWav(blocks);
    await accessStore((store) => store.put({ index, bytes }, getTakeKey(index)));
    state.takes.set(index, bytes);
    state.lastIndex = index;
    state.index = Math.min(index + 1, prompts.length - 1);
  }
  state.blocks = null;
  state.isStopping = false;
  render(problem ? "" : state.index === index ? messages.finished : messages.kept);
}

function moveTo(index) {
  state.index = index;
  state.lastIndex = null;
  showError("");
  render();
}

const ACTIONS = {
  record: () => (state.blocks ? stopRecording() : startRecording()),
  replay() {
    URL.revokeObjectURL(player.src);
    player.src = URL.createObjectURL(new Blob([state.takes.get(getReviewIndex())], { type: "audio/wav" }));
    player.play().catch(() => {}); // A new take interrupts it.
  },
  redo() {
    moveTo(getReviewIndex()); // The old take stays until a usable one replaces it.
    startRecording();
  },
  back: () => moveTo(state.index - 1),
  skip: () => moveTo(state.index + 1),
  save: saveArchive,
  async erase() {
    if (!confirm(messages.eraseQuestion)) return;
    await accessStore((store) => store.delete(getTakeRange()));
    state.takes.clear();
    moveTo(0);
  },
};
const SHORTCUTS = { Space: "record", KeyP: "replay", KeyR: "redo", ArrowLeft: "back", ArrowRight: "skip", KeyS: "save" };

async function startSession(event) {
  event.preventDefault();
  if (!navigator.mediaDevices) return showError(messages.unsupported);
  try {
    await openMicrophone();
  } catch (error) {
    return showError(["NotAllowedError", "SecurityError"].includes(error.name) ? messages.refused : messages.missing);
  }
  showError("");
  const script = Number(getElement("script").value);
  state.speaker = { name: getElement("name").value.trim(), script, consentedAt: new Date().toISOString() };
  state.prompts = plan.scripts[script].prompts;
  await accessStore((store) => store.put(state.speaker, "speaker"));
  const stored = await accessStore((store) => store.getAll(getTakeRange()));
  if (stored) state.takes = new Map(stored.map(({ index, bytes }) => [index, bytes]));
  state.index = Math.max(0, state.prompts.findIndex((_, index) => !state.takes.has(index)));
  state.lastIndex = null;
  getElement("setup").hidden = true;
  getElement("session").hidden = false;
  render();
  getElement("record").focus();
}

function handleShortcut(event) {
  if (getElement("session").hidden || event.ctrlKey || event.metaKey || event.altKey || !SHORTCUTS[event.code]) return;
  event.preventDefault();
  if (event.type === "keydown" && !event.repeat) getElement(SHORTCUTS[event.code]).click();
}

async function initialize() {
  document.documentElement.lang = plan.language;
  for (const element of document.querySelectorAll("[data-text]")) element.textContent = messages[element.dataset.text];
  const options = plan.scripts.map(({ speaker }, index) => new Option(`${index + 1} ${speaker}`.trim(), index));
  getElement("script").append(...(options.length > 1 ? [new Option("", "")] : []), ...options);
  getElement("name").addEventListener("input", ({ target }) => {
    const index = plan.scripts.findIndex(({ speaker }) => speaker && speaker.toLowerCase() === target.value.trim().toLowerCase());
    if (index >= 0) getElement("script").value = index;
  });
  getElement("setup").addEventListener("submit", startSession);
  for (const [id, action] of Object.entries(ACTIONS)) getElement(id).addEventListener("click", action);
  for (const type of ["keydown", "keyup"]) document.addEventListener(type, handleShortcut);
  await openDatabase().catch(() => {}); // accessStore reports it.
  const speaker = await accessStore((store) => store.get("speaker"));
  if (speaker && !getElement("name").value) {
    getElement("name").value = speaker.name;
    getElement("script").value = speaker.script;
  }
}

initialize();
