-- Books as format 1 stores them. Every later release must open these, so this file never changes.
PRAGMA application_id = 1919184225;
PRAGMA user_version = 1;
CREATE TABLE boot (id TEXT NOT NULL);
CREATE TABLE connections (serial INTEGER PRIMARY KEY, json BLOB NOT NULL);
CREATE TABLE port_downs (device_id TEXT, port INTEGER, at REAL NOT NULL, PRIMARY KEY (device_id, port));
INSERT INTO boot VALUES ('$BOOT');
INSERT INTO connections VALUES (2, CAST('["ab-2",10.0,["web",null,null,null],
  [null,[64,192],[16,48],64,0,true,4096,1,1,0,0,true,false],"192.0.2.9",[300.0,1e12],"active",
  ["$DEVICE",1,[0,"fe80::1","ib",null],0,[32,96],64,36864],[["ab-s3",2,128,["$DEVICE"]]],[32,96],
  [["sim0",1,[64,192],"no_memory"]],["no_memory","64/192 on sim0: no room"],[false,true,false]]' AS BLOB));
INSERT INTO connections VALUES (5, CAST('["ab-5",11.0,["http",null,null,null],
  ["absent",[64,192],[16,48],64,0,true,4096,1,1,0,0,true,false],null,[300.0,1e12],"active",
  null,[],null,[],["no_device","there is no device absent"],[true,false,false]]' AS BLOB));
