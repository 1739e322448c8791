"use strict";
const getElement = (id) => document.getElementById(id);
const { views, unmovedColor } = JSON.parse(getElement("clouds").textContent);
const canvases = [getElement("clean"), getElement("adversarial")];
const camera = { yaw: 2.53, pitch: 0.38 };
let scene;

const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

function splitIntoTriples(numbers) {
  const count = numbers.length / 3;
  return Array.from({ length: count }, (_, i) => [...numbers.subarray(3 * i, 3 * i + 3)]);
}

function selectView(index) {
  const view = views[(getElement("choice").selectedIndex = (index + views.length) % views.length)];
  scene = { stepsPerRadius: view.steps_per_radius, colors: splitIntoTriples(decodeBase64(view.colors)) };
  for (const part of ["clean", "unmoved", "moved", "origins", "removed"]) {
    scene[part] = splitIntoTriples(new Int16Array(decodeBase64(view[part]).buffer));
  }
  for (const id of ["clean_prediction", "prediction", "caption", "max_norm"]) getElement(id).textContent = view[id];
  for (const id of ["clean_prediction", "prediction"]) getElement(id).className = view[id] === view.label ? "" : "wrong";
  getElement("label").textContent = view.clean_prediction === view.label ? "" : `Its label is ${view.label}`;
  getElement("scale").hidden = !scene.moved.length;
  drawScene();
}

// Clears a canvas, and returns its context and the projection of a point to [x, y, depth].
function prepareCanvas(canvas) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const context = canvas.getContext("2d");
  context.scale(devicePixelRatio, devicePixelRatio);
  const scale = Math.min(width, height) / 2.15 / scene.stepsPerRadius;
  const { yaw, pitch } = camera;
  const project = ([x, y, z]) => {
    const viewX = x * Math.cos(yaw) + z * Math.sin(yaw);
    const rotatedZ = z * Math.cos(yaw) - x * Math.sin(yaw);
    const viewY = y * Math.cos(pitch) - rotatedZ * Math.sin(pitch);
    const depth = y * Math.sin(pitch) + rotatedZ * Math.cos(pitch);
    return [width / 2 + scale * viewX, height / 2 - scale * viewY, depth / scene.stepsPerRadius];
  };
  return [context, project];
}

// Distant points fade and shrink, which is the only depth cue in a static frame.
function drawPoints(context, points, radius, color) {
  points.forEach(([x, y, depth], index) => {
    const weight = Math.min(1.2, Math.max(0.45, 0.85 + 0.45 * depth));
    context.fillStyle = `rgb(${color(index)},${weight})`;
    context.beginPath();
    context.arc(x, y, radius * (0.5 + weight / 2), 0, 2 * Math.PI);
    context.fill();
  });
}

function drawLines(context, segments, color) {
  context.strokeStyle = color;
  context.beginPath();
  for (const [from, to] of segments) {
    context.moveTo(from[0], from[1]);
    context.lineTo(to[0], to[1]);
  }
  context.stroke();
}

function drawScene() {
  const [[left, project], [right]] = canvases.map(prepareCanvas);
  const radius = Math.min(2, canvases[0].clientHeight / 5 / Math.sqrt(scene.clean.length));
  drawPoints(left, scene.clean.map(project), radius, () => unmovedColor);
  drawPoints(right, scene.unmoved.map(project), radius, () => unmovedColor);
  const moved = scene.moved.map(project);
  drawLines(right, scene.origins.map((origin, i) => [project(origin), moved[i]]), "dimgray");
  drawPoints(right, moved, scene.origins.length ? 2 * radius : radius, (i) => scene.colors[i]);
  const buildCross = ([x, y]) => [2, -2].map((d) => [[x - 2, y - d], [x + 2, y + d]]);
  drawLines(right, scene.removed.map(project).flatMap(buildCross), "#b3001b");
}

function rotateCamera(yawDelta, pitchDelta) {
  camera.yaw += yawDelta;
  camera.pitch = Math.min(Math.PI / 2, Math.max(-Math.PI / 2, camera.pitch + pitchDelta));
  drawScene();
}

for (const canvas of canvases) {
  canvas.onpointerdown = (event) => {
    getElement("spin").checked = false;
    canvas.setPointerCapture(event.pointerId);
  };
  canvas.onpointermove = (event) => {
    if (canvas.hasPointerCapture(event.pointerId)) rotateCamera(event.movementX / 120, event.movementY / 120);
  };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!step) return;
    event.preventDefault();
    rotateCamera(step[0] / 8, step[1] / 8);
  };
}
for (const view of views) getElement("choice").add(new Option(view.name));
getElement("choice").onchange = (event) => selectView(event.target.selectedIndex);
getElement("previous").onclick = () => selectView(getElement("choice").selectedIndex - 1);
getElement("next").onclick = () => selectView(getElement("choice").selectedIndex + 1);
for (const link of document.querySelectorAll("[data-view]")) {
  link.onclick = () => selectView(Number(link.dataset.view));
}
getElement("spin").checked = !matchMedia("(prefers-reduced-motion)").matches;
addEventListener("resize", drawScene);
selectView(0);

let isVisible = true;
new IntersectionObserver(([entry]) => (isVisible = entry.isIntersecting)).observe(getElement("viewer"));
setInterval(() => getElement("spin").checked && isVisible && !document.hidden && rotateCamera(0.012, 0), 33);
