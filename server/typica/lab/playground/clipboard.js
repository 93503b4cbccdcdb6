// Makes buttons copy text to the clipboard.

const CONFIRMATION_MS = 1500;

export function copyOnClick(button, makeText) {
  const label = button.textContent;
  button.onclick = async () => {
    const text = makeText();
    try {
      await navigator.clipboard.writeText(text);
    } catch {
      // A page that comes from another machine over plain HTTP has no clipboard.
      showCopyDialog(text);
      return;
    }
    button.textContent = "Copied";
    setTimeout(() => {
      button.textContent = label;
    }, CONFIRMATION_MS);
  };
}

function showCopyDialog(text) {
  const dialog = document.querySelector("#copy-dialog");
  const box = dialog.querySelector("textarea");
  box.value = text;
  dialog.showModal();
  box.select();
}
