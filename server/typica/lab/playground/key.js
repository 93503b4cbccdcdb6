// Asks for the API key when the server wants one, and keeps it until the tab is closed.

const STORAGE_NAME = "typica-key";
const dialog = document.querySelector("#key-dialog");
const input = dialog.querySelector("input");
let pendingAnswer = null;

export const storedKey = () => sessionStorage.getItem(STORAGE_NAME);

/**
 * Opens the dialog, and resolves to whether a key was given. Requests that are refused
 * together share one dialog.
 */
export function askForKey() {
  pendingAnswer ??= new Promise((resolve) => {
    const error = storedKey() ? "The server refused that key." : "";
    dialog.querySelector(".error").textContent = error;
    let isGiven = false;
    dialog.onsubmit = () => {
      sessionStorage.setItem(STORAGE_NAME, input.value.trim());
      isGiven = true;
    };
    dialog.onclose = () => {
      input.value = "";
      pendingAnswer = null;
      resolve(isGiven);
    };
    dialog.showModal();
  });
  return pendingAnswer;
}
