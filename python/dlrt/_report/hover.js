// Shows the values nearest to the pointer. The rest of the page works without this script.
for (const figure of document.querySelectorAll("figure")) {
  const {axis: [left, right, lastStep], curves} = JSON.parse(figure.dataset.hover);
  const tip = figure.appendChild(document.createElement("output"));
  const nearest = (points, step) =>
    points.reduce((a, b) => (Math.abs(b[0] - step) < Math.abs(a[0] - step) ? b : a));

  for (const svg of figure.querySelectorAll("svg")) {
    svg.onpointerleave = () => figure.classList.remove("hovered");
    svg.onpointermove = svg.onpointerdown = (event) => {
      const box = svg.getBoundingClientRect();
      const width = svg.viewBox.baseVal.width;
      const pointer = ((event.clientX - box.left) / box.width) * width;
      const [step] = nearest(curves.flat(), ((pointer - left) / (right - left)) * lastStep);
      tip.replaceChildren();
      curves.forEach((points, run) => {
        if (points.length === 0) return;
        const [at, value] = nearest(points, step);
        const row = tip.appendChild(document.createElement("div"));
        row.className = `key run${run}`;
        row.textContent = `${value ?? "not finite"} at step ${at.toLocaleString("en")}`;
      });
      const x = left + (step / lastStep) * (right - left);
      svg.querySelector(".cursor").setAttribute("transform", `translate(${x})`);
      tip.style.left = x < width / 2 ? `${(100 * x) / width}%` : "";
      tip.style.right = x < width / 2 ? "" : `${100 - (100 * x) / width}%`;
      figure.classList.add("hovered");
    };
  }
}
