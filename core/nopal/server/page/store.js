// Conversations, kept in IndexedDB, since localStorage has no room for images.

const settled = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });

let opened;

async function chats(mode) {
  if (!opened) {
    const request = indexedDB.open("nopal", 1);
    request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
    opened = settled(request);
  }
  return (await opened).transaction("chats", mode).objectStore("chats");
}

async function change(apply) {
  const store = await chats("readwrite");
  apply(store);
  await new Promise((resolve, reject) => {
    store.transaction.oncomplete = resolve;
    store.transaction.onabort = () => reject(store.transaction.error);
  });
}

export const all = async () => settled((await chats("readonly")).getAll());
export const save = (chat) => change((store) => store.put(chat));
export const remove = (id) => change((store) => store.delete(id));
