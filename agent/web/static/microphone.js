// Records one word at a time, and detects its end from the signal level.

const POLL_MS = 20;
const TRAILING_SILENCE_MS = 350;
const MAX_RECORDING_MS = 5000;
const MIN_SPEECH_MS = 100;
const MIN_SPEECH_DB = -45;
const SPEECH_MARGIN_DB = 12; // above the noise floor
const SILENCE_MARGIN_DB = 18; // below the word's peak

export class Microphone {
  static async open() {
    // The browser's speech processing distorts the voice, and suppresses a held vowel as noise.
    const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
    return new Microphone(await navigator.mediaDevices.getUserMedia({ audio }));
  }

  constructor(stream) {
    this.stream = stream;
    this.context = new AudioContext();
    this.analyser = new AnalyserNode(this.context, { fftSize: 1024 });
    this.context.createMediaStreamSource(stream).connect(this.analyser);
  }

  close() {
    for (const track of this.stream.getTracks()) track.stop();
    this.context.close();
  }

  measureLevelDb() {
    const samples = new Float32Array(this.analyser.fftSize);
    this.analyser.getFloatTimeDomainData(samples);
    return 10 * Math.log10(samples.reduce((sum, x) => sum + x * x, 1e-9) / samples.length);
  }

  async waitForEndpoint() {
    const startedAt = performance.now();
    let [noiseDb, peakDb, speechMs, speechAt, now] = [0, -Infinity, 0, startedAt, startedAt];
    while (now - startedAt < MAX_RECORDING_MS) {
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      const levelDb = this.measureLevelDb();
      const elapsedMs = performance.now() - now;
      now += elapsedMs;
      noiseDb = Math.min(noiseDb, levelDb);
      peakDb = Math.max(peakDb, levelDb);
      if (levelDb > Math.max(MIN_SPEECH_DB, noiseDb + SPEECH_MARGIN_DB, peakDb - SILENCE_MARGIN_DB)) {
        speechMs += elapsedMs;
        speechAt = now;
      } else if (speechMs >= MIN_SPEECH_MS && now - speechAt >= TRAILING_SILENCE_MS) {
        return;
      }
    }
  }

  // Return a Blob of one word. `onStart` is called once the recorder is running.
  async recordWord(onStart) {
    const recorder = new MediaRecorder(this.stream, { audioBitsPerSecond: 128000 });
    const recorded = new Promise((resolve, reject) => {
      recorder.ondataavailable = (event) => resolve(event.data);
      recorder.onerror = (event) => reject(event.error);
    });
    recorder.start();
    onStart();
    await this.waitForEndpoint();
    recorder.stop();
    return recorded;
  }
}
