// Applies a filter as soon as it is chosen.
document.querySelectorAll("select").forEach((menu) => menu.addEventListener("change", () => menu.form.submit()));
